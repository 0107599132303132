import pytest

from stagewatch.service.dashboard.assets import join_modules


def write(folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.js").write_text(source)
    return folder / "page.js"


def test_a_shared_module_comes_once_and_before_its_users(tmp_path):
    script = join_modules(
        write(
            tmp_path,
            base='export const $ = "base";\nexport async function go() {}\n',
            part='import { $ } from "./base.js";\nexport class Part {}\n',
            page='import { Part } from "./part.js";\nimport { go } from "./base.js";\ngo();\n',
        )
    )
    assert script.count('"base"') == 1
    assert script.index("return { $, go }") < script.index("class Part") < script.index("go();")


@pytest.mark.parametrize(
    "line", ["export let count = 0;", "export default 1;", 'import { a as b } from "./a.js";']
)
def test_a_form_that_would_change_its_meaning_is_refused(tmp_path, line):
    with pytest.raises(ValueError, match=r"page\.js has a form"):
        join_modules(write(tmp_path, page=f"{line}\n"))
