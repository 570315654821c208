"""Shows that contrib/lib/layers.py finds each kind of fault, in small trees."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CHECKER = Path(__file__).resolve().parents[2] / "contrib/lib/layers.py"
CLEAN = {
    "low/a.h": "void a(void);\n",
    "low/a.c": '#include "a.h"\nvoid a(void)\n{\n    puts("b()"); /* b() */\n}\n',
    "left/b.h": "#include <x/low/a.h>\n",
    "left/b.c": "void b(void)\n{\n    a();\n}\n",
    "right/c.h": '#include "../low/a.h"\n',
}


class Layers(unittest.TestCase):
    def faults(self, files: dict[str, str]) -> str:
        root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name, text in (CLEAN | files).items():
            (root / "src/x" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "src/x" / name).write_text(text)
        result = subprocess.run(
            [sys.executable, CHECKER],
            input="src/x --files: low < left right\n",
            cwd=root,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode != 0, result.stderr != "")
        return result.stderr

    def test_clean_tree(self) -> None:
        self.assertEqual(self.faults({}), "")

    def test_use_of_a_higher_or_equal_layer(self) -> None:
        for name, text in {
            "low/d.h": "#include <x/left/b.h>\n",
            "right/d.h": '#include "../left/b.h"\n',
            "right/d.c": "static void d(void)\n{\n    b();\n}\n",
        }.items():
            self.assertRegex(self.faults({name: text}), f"{name} .* src/x/left/b.., which is not")

    def test_circle_of_includes_or_calls(self) -> None:
        includes = {"low/d.c": '#include "e.h"\n', "low/d.h": "", "low/e.h": '#include "d.h"\n'}
        calls = {
            "low/d.c": "void d(void)\n{\n    e();\n}\n",
            "low/e.c": "void e(void)\n{\n    d();\n}\n",
        }
        for files in includes, calls:
            self.assertRegex(self.faults(files), "a circle.*src/x/low/d, src/x/low/e")

    def test_unlisted_folder(self) -> None:
        self.assertIn("differ in: new", self.faults({"new/d.c": ""}))


if __name__ == "__main__":
    unittest.main()
