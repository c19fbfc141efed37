import csv
import io
import json

import anyio
import pytest

from agentroster.cli.main import main
from tests.ledger.kit import ask, on, registry_on
from tests.ledger.postgres import PASSWORD

USERS = ["007", '=SUM(A1),"x"', "[bold]Zoë\x1b[2J\nsecond line"]


@pytest.fixture
def usage(capsys):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as exit:
            main(["usage", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert exit.value.code == code, out + err
        return out + err

    return run


def fill(url):
    async def spend():
        async with registry_on(url) as registry:
            with on(registry, 2027, 1, 1):
                for user in USERS:
                    await ask(registry, user=user)
            with on(registry, 2027, 1, 2):
                await ask(registry, "globex", model="unpriced")
                async with registry.run(tenant="initech"):
                    await registry.usage.acharge("2e-7")

    anyio.run(spend)


def test_the_table_is_by_tenant_and_model_and_says_what_is_unknown(url, usage):
    fill(url)
    assert [line.split() for line in usage(url, "--since", "2027-01-02").splitlines()] == [
        "tenant model requests input_tokens output_tokens cost known_cost unpriced estimated".split(),  # noqa: SIM905
        ["globex", "lab/unpriced", "1", "1000", "100", "unknown", "0", "1", "0"],
        ["initech", "1", "0", "0", "0.0000002", "0.0000002", "0", "0"],
    ]


def test_text_stays_text_in_every_form(sqlite, usage):
    fill(sqlite)
    arguments = sqlite, "--tenant", "acme", "--by", "user,day"
    table, text = usage(*arguments), usage(*arguments, "--csv")
    assert "[bold]Zoë" in table and "\x1b" not in table
    assert [row["user"] for row in csv.DictReader(io.StringIO(text))] == [USERS[0], f"'{USERS[1]}", USERS[2]]
    assert '\n"007","2027-01-01",1,' in text
    assert [line["user"] for line in json.loads(usage(*arguments, "--json"))] == USERS


def test_the_ledger_can_be_a_file_a_variable_or_an_apps(sqlite, usage, tmp_path, monkeypatch):
    fill(sqlite)
    (tmp_path / "billed.py").write_text(f"from tests.ledger.kit import registry_on\napp = registry_on({sqlite!r})")
    monkeypatch.syspath_prepend(tmp_path)
    expected = usage(tmp_path / "usage.db")
    assert usage("--app", "billed:app") == expected
    monkeypatch.setenv("AGENTROSTER_LEDGER", sqlite)
    assert usage() == expected
    assert usage("--until", "2027-01-01", code=1) == "No usage.\n"


def test_mistakes_get_a_message_and_make_no_file(sqlite, usage, tmp_path):
    assert "which ledger" in usage(code=2)
    assert "No such file" in usage(sqlite, code=2)
    assert list(tmp_path.iterdir()) == []
    fill(sqlite)
    assert "only by day, tenant" in usage(sqlite, "--by", "colour", code=2)
    assert "--since is a date" in usage(sqlite, "--since", "yesterday", code=2)
    (tmp_path / "notes.txt").write_text("no database " * 100)
    assert "not a database" in usage(tmp_path / "notes.txt", code=2)


def test_a_refused_connection_says_why_without_the_password(postgres, usage):
    printed = usage(postgres.new_database().replace(PASSWORD, "mistaken-secret"), code=2)
    assert "password authentication failed" in printed and "mistaken-secret" not in printed
