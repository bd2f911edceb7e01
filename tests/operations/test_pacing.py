import asyncio

from outlast.activities.pacing import MOST_BETWEEN_STEPS, MOST_NEW_IN_LINE, Pacing


async def test_results_are_held_back_until_another_task_begins_its_next_step():
    pacing, ran = Pacing(longest_s=600), asyncio.Event()

    async def step():
        ran.set()
        return "done"

    for task in range(2 * MOST_BETWEEN_STEPS):
        await pacing.run(f"ended-{task}", "end_task", step)  # These keep no place.
    for task in range(MOST_BETWEEN_STEPS):
        for _ in range(3):  # A task has one place, however many steps it takes.
            await pacing.run(f"task-{task}", "call_model", step)

    ran.clear()
    held = asyncio.ensure_future(pacing.run("late", "call_model", step))
    await ran.wait()
    assert not held.done()

    slow_step = asyncio.ensure_future(pacing.run("task-0", "run_tool", asyncio.Event().wait))
    assert await held == "done"
    slow_step.cancel()


async def test_a_task_that_has_begun_waits_behind_only_a_few_new_ones():
    pacing, finished = Pacing(longest_s=600), asyncio.Queue()

    async def step():
        pass

    async def run(task, activity):
        await pacing.run(task, activity, step)
        finished.put_nowait(task)

    for task in range(MOST_BETWEEN_STEPS):
        await pacing.run(f"task-{task}", "call_model", step)
    new = [f"new-{number}" for number in range(10)]
    waiting = [asyncio.ensure_future(run(task, "begin_task")) for task in new]
    waiting.append(asyncio.ensure_future(run("begun", "call_model")))
    order, slow_steps = [], []
    for task in range(len(waiting)):  # Each of these steps frees one place.
        slow_steps.append(asyncio.ensure_future(pacing.run(f"task-{task}", "run_tool", asyncio.Event().wait)))
        order.append(await finished.get())
    for step in slow_steps:
        step.cancel()

    assert order == [*new[:MOST_NEW_IN_LINE], "begun", *new[MOST_NEW_IN_LINE:]]
