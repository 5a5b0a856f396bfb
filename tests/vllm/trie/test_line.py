"""The line, on its own."""

import asyncio

from gen_plugins.vllm.frontend.line import Caller, FairLine


def order_of(line, visits, cancelled=()):
    """Who enters when, with the seats and tokens then inside. Each visit stays for one tick."""

    async def scenario():
        inside, seen = [], []

        async def visit(name, caller, *cost):
            leave = await line.enter(caller, *cost)
            inside.append(cost)
            seen.append((name, *map(sum, zip(*inside, strict=True))))
            await asyncio.sleep(0.001)
            inside.remove(cost)
            leave()

        tasks = {own[0]: asyncio.create_task(visit(*own)) for own in visits}
        await asyncio.sleep(0)
        for name in cancelled:
            tasks.pop(name).cancel()
        await asyncio.gather(*tasks.values())
        assert not line.waiting and not any(caller.share for _, caller, *_ in visits)
        return seen

    return asyncio.run(scenario())


def test_a_newcomer_waits_for_one_turn_of_a_batch_and_priority_comes_first():
    batch = Caller()
    visits = [(n, batch, 1, 10) for n in range(3)]
    visits += [("late", Caller(1), 1, 10), ("small", Caller(), 1, 1), ("urgent", Caller(-1), 1, 10)]
    names = [name for name, *_ in order_of(FairLine(4, 10), visits)]
    assert names == [0, "urgent", "small", 1, 2, "late"]


def test_seats_and_tokens_bound_what_is_inside_and_nothing_passes_a_large_request():
    costs = [(1, 6), (1, 10), (1, 9), (1, 1), (2, 0), (2, 0)]
    visits = [(n, Caller(), *cost) for n, cost in enumerate(costs)]
    seen = order_of(FairLine(3, 10), visits, cancelled=[2])
    assert [name for name, *_ in seen] == [0, 1, 3, 4, 5]
    assert all(seats <= 3 and tokens <= 10 for _, seats, tokens in seen)
