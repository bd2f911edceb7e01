"""Images and PDFs in what people send."""

import pytest

from outlast import Agent, Media, OutlastError, ask_user
from outlast.core.media import MAX_BYTES, read_media
from outlast.testing import call, error, say
from tests.cli.support import outlast

PNG, PDF = b"\x89PNG\r\n\x1a\n", b"%PDF-1.7"


@pytest.fixture
def shot(tmp_path):
    (tmp_path / "shot.dat").write_bytes(PNG)
    return tmp_path / "shot.dat"


async def test_a_prompt_an_answer_and_a_follow_up_carry_media(deployment, shot):
    model = deployment.script([call("ask_user", question="Which?"), "Seen.", "Seen too."])
    await deployment.serve(Agent("critic", tools=[ask_user], sandbox_tools=False, model="claude-sonnet-5-6"))
    client = deployment.client

    task = await client.start("Look.", id="look", media=[shot])
    assert await client.start("Look.", id="look", media=[shot]) == task
    with pytest.raises(OutlastError, match="another `media`"):
        await client.start("Look.", id="look")
    await deployment.until(task, lambda status: status.question)
    await client.say(task, "", media=[Media.of("spec.pdf", PDF)])
    assert (await client.wait(task)).result == "Seen."
    await outlast("resume", task, "And this?", "--media", str(shot))
    assert (await client.wait(task)).result == "Seen too."

    assert [(len(each.images), len(each.documents)) for each in model.requests] == [(1, 0), (1, 1), (2, 1)]
    assert model.requests[-1].user_texts == ["Look.", "spec.pdf", "And this?"]
    log = (await outlast("log", task)).stdout
    assert "with spec.pdf" in log and "claude-sonnet-5-6, " in log


async def test_a_person_is_told_when_the_model_could_not_see_a_file(deployment, shot):
    model = deployment.script(lambda r: error(400, "No images.") if r.images else [say(), "Blind."][r.turn])
    await deployment.serve(Agent("critic", sandbox_tools=False))

    status = await deployment.client.run("Look.", media=[shot])

    assert (status.result, model.request_count) == ("Blind.", 3)
    assert "refused shot.dat" in status.warnings[0]
    assert "cannot see it" in model.requests[-1].prompt


def test_a_file_that_no_model_takes_is_refused_with_the_cause(tmp_path):
    (tmp_path / "notes.png").write_text("text")
    with (tmp_path / "huge.pdf").open("wb") as huge:
        huge.write(PDF)
        huge.truncate(100 * MAX_BYTES)
    causes = {"notes.png": "is not a PNG", "huge.pdf": "20 MiB", "absent": "No such file", ".": "directory"}
    for name, cause in causes.items():
        with pytest.raises(OutlastError, match=cause):
            read_media([tmp_path / name])
