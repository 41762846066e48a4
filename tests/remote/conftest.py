from ssh_hosts import lab as lab
