from pypto_ops.cli import main


def test_the_demo_reports_its_kernels_and_matches_eager(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "M=256 K=768 N=3072: y0 = gelu((a @ b) + x0)" in output
    assert "library op attention" in output
    assert "The compiled block matches eager." in output
