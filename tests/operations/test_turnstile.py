import asyncio

from outlast.core.turnstile import Turnstile


async def crowd(turnstile):
    """The order of entry, and the most that were inside at once."""
    inside, entered = set(), {}

    async def enter(number):
        async with turnstile.turn():
            inside.add(number)
            entered[number] = len(inside)
            await asyncio.sleep(0)
            inside.remove(number)

    await asyncio.gather(*map(enter, range(10)))
    return list(entered), max(entered.values())


def test_a_burst_goes_through_in_order_a_few_at_a_time_in_any_loop():
    turnstile = Turnstile(3, longest_s=600)
    for _ in range(2):
        assert asyncio.run(crowd(turnstile)) == (list(range(10)), 3)


async def test_a_stuck_turn_holds_up_nobody_and_frees_its_place_only_once():
    turnstile = Turnstile(1, longest_s=0.2)
    async with turnstile.turn():
        assert await crowd(turnstile) == (list(range(10)), 1)
    assert await crowd(turnstile) == (list(range(10)), 1)


async def test_cancelled_turns_keep_no_place():
    turnstile, is_inside = Turnstile(1, longest_s=600), asyncio.Event()

    async def stay():
        async with turnstile.turn():
            is_inside.set()
            await asyncio.Future()

    inside_and_waiting = asyncio.gather(stay(), stay())
    await is_inside.wait()
    inside_and_waiting.cancel()
    await asyncio.wait([inside_and_waiting])
    assert await crowd(turnstile) == (list(range(10)), 1)
