import pytest
from ssh_hosts import lab_of, why_no_sshd


@pytest.fixture
def lab(cli):
    if reason := why_no_sshd():
        pytest.skip(reason)
    with lab_of(cli, "lab1", "lab2") as lab:
        yield lab
