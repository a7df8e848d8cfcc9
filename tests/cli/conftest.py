import pytest

from sieveops._cli import main


@pytest.fixture
def cli(capsys):
    def run(line, status=0):
        try:
            assert main(line.split()) == status
        except SystemExit as exit:
            assert exit.code == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return run
