import pytest

from examples.library.__main__ import main
from examples.library.tools import FileSearch, Rag


def test_each_kind_of_agent_answers(capsys):
    main([])
    out, err = capsys.readouterr()
    assert [line[7:] for line in out.splitlines() if line.startswith("    ->")] == [
        "Hand in receipts within 60 days. Train tickets need no approval, but flights do. (expenses.md)",
        "Everyone has 30 days of holiday a year. Up to five unused days carry over until March. (holidays.md)",
        "expenses.md, holidays.md",
        "8.04672 km",
        "5 words",
    ]
    assert err == ""


@pytest.fixture
def notes(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "inside.md").write_text("The inside word.")
    (tmp_path / "outside.md").write_text("The outside word.")
    (notes / "link.md").symlink_to(tmp_path / "outside.md")
    (notes / "up").symlink_to(tmp_path)
    return notes


def test_the_tools_stay_in_their_directory(notes):
    assert FileSearch(notes)("*.md") == ["inside.md"]
    assert FileSearch(notes)("../*.md") == Rag(notes)("outside") == []


@pytest.mark.parametrize("question", ['word" OR file:*', "NEAR(word NOT", "words?"])
def test_a_question_is_never_read_as_a_query(notes, question):
    assert Rag(notes)(question) == ["The inside word. (inside.md)"]
