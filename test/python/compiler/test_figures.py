import json

from support import EXAMPLES

from bench.figures import write_page


def test_each_run_has_its_own_table_with_card_and_commit(tmp_path):
    def race(problem, unit, **speeds):
        results = {name: {"speed": speed} for name, speed in speeds.items()}
        return {"problem": problem, "unit": unit, "in_graphs": unit == "GB/s", "results": results}

    runs = {
        "one": ("Card A", [race("p", "TFLOP/s", attn=2.2, peer=1), race("q", "TFLOP/s", attn=3)]),
        "two": ("Card B", [race("r", "GB/s", attn=40)]),
    }
    for suite, (card, races) in runs.items():
        about = {"card": card, "commit": "abc", "versions": {"torch": "2"}, "sustained": False}
        (tmp_path / f"{suite}.json").write_text(json.dumps(about | {"races": races}))
    _, one, two = write_page(tmp_path).split("## ")
    assert "Card A. Commit abc, with torch 2." in one
    assert "| TFLOP/s | attn | peer |\n| --- | --- | --- |\n| p | 2 | 1 |\n| q | 3 |  |" in one
    assert "Card B" in two
    assert "| r, in CUDA graphs | 40 |" in two


def test_the_page_is_that_of_the_committed_reports():
    page = (EXAMPLES.parent / "docs" / "figures.md").read_text()
    assert page == write_page(EXAMPLES.parent / "bench" / "results") + "\n"
