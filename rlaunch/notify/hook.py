from rlaunch.launch.hook import start_hook as start_hook
