import re
import subprocess
import sys
from pathlib import Path

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def test_the_code_runs_and_prints_what_the_page_shows(tmp_path):
    script = tmp_path / "square.py"
    script.write_text("\n\n".join(blocks("python")))
    printed = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    printed = printed.replace(str(script), script.name)
    excerpts = [excerpt for block in blocks("text") for excerpt in block.split("...\n") if excerpt]
    assert len(excerpts) == 3
    for excerpt in excerpts:
        assert excerpt in printed
    assert "Fused kernels: 2" in printed
    assert (tmp_path / "square.svg").exists()
