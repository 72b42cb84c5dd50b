"""Prompts in, scored groups out. Sessions are scored as they end, while the others generate.

Single turns on an engine that decodes in rounds finish in an order that is counted in decoding steps, and so is the
same in every run. All other sessions finish by the clock.
"""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Sequence

from rollout.agents.generation import GenerationPlan
from rollout.engines.protocol import Rounds
from rollout.prompts import Row
from rollout.trajectory import SessionId
from trainer.collection.activity import Activity
from trainer.collection.dispatch import Dispatcher, Placement
from trainer.collection.failures import first_few
from trainer.collection.launched import Collector, Launch, Launched
from trainer.collection.ledger.entries import sampled_tokens
from trainer.collection.scored import Group
from workers.decoding.requests import Request, Round

_ROUND_STEPS = 8  # While a decision is pending: which group starts next, or whether the batch is full.
_ABORT_SECONDS = 0.02  # Between aborts. A request that was on its way has missed the one before.


class Groups:
    """Groups that were launched, and are not yet taken. They may outlive a batch."""

    def __init__(self, collector: Collector, rows: Sequence[Row], plan: GenerationPlan, *, cuts: bool = False) -> None:
        """`rows` are all that it may be given. `cuts`: some groups will not be taken, so only whole ones are scored."""
        self._collector = collector
        self._supervisor = collector.supervisor
        self._plan = plan
        self._cuts = cuts
        engine = collector.engine
        are_single_turns = all(map(collector.agents.is_single_turn, rows))
        self._rounds: Rounds | None = engine.rounds if are_single_turns else None
        self._clients = self._rounds.clients if self._rounds else engine.clients
        room = engine.capacity if are_single_turns else 2 * engine.capacity  # Agents spend time in their tools.
        self._dispatcher = Dispatcher(len(self._clients), room, collector.scorer.config.max_concurrent_sessions)
        self._numbers = itertools.count()
        self._launched: dict[int, Launched] = {}  # By number, in the order of their launch.
        self._finished: list[Launched] = []  # In the order of their end.
        self._progress = asyncio.Event()
        self._is_generating = False
        self._new_sessions = 0  # Launched since groups were last taken.
        self.sends_scouts = False
        self.activity = Activity(len(self._clients), lambda: self._dispatcher.waiting)
        self.begin_step(plan.step)

    def __len__(self) -> int:
        return len(self._launched)

    @property
    def unfinished(self) -> list[Launch]:
        """In the order of their launch. Their heads are as the last `suspend` left them."""
        return [launched.launch for launched in self._launched.values()]

    def begin_step(self, step: int) -> None:
        """The figures below count from here."""
        self._plan = dataclasses.replace(self._plan, step=step)
        self._dispatcher.begin_step()
        self.activity.reset()
        self.scoring_seconds = 0.0  # What was left of it when generation ended.
        self.discarded_tokens = 0
        self.estimated_steps = 0  # Along the longest chain of sessions that each began after the one before had ended.
        for launched in self._launched.values():
            launched.plan = self._plan
            launched.first_clocks = {index: -launched.tokens.get(index, 0) for index in launched.tasks}

    def launch(self, launches: Sequence[Launch]) -> None:
        """They start when groups are next taken or waited for."""
        self._supervisor.run(self._launch(launches))

    def wait_until_generated(self) -> None:
        self._generate(len(self), 0)

    def take(self, count: int, oldest: int = 0) -> list[Group]:
        """That many of the oldest, and then the first to finish, in the order of their launch.

        A reward model may leave the engine asleep.
        """
        if not 0 < count <= len(self) or oldest > count:
            raise ValueError(f"cannot take {count} of {len(self)} launched groups, with the {oldest} oldest")
        chosen = self._generate(count, oldest)
        taken = self._supervisor.run(self._removed(chosen))
        if not self._launched or self._collector.scorer.rewards.takes_devices:
            self.suspend()
        started = time.perf_counter()
        groups = self._supervisor.run(self._scored(taken))
        self.scoring_seconds += time.perf_counter() - started
        return groups

    def suspend(self) -> None:
        """Leaves the engine idle. The groups go on from their tokens when any is next taken."""
        if self._is_generating:
            self._supervisor.run(self._suspend())

    def cancel(self, oldest: int | None = None) -> list[Row]:
        """Gives up that many of the oldest groups, or all."""
        given_up = list(self._launched)[:oldest]
        if not given_up:
            return []
        self.suspend()
        return self._supervisor.run(self._cancel(given_up))

    def _generate(self, count: int, oldest: int) -> list[Launched]:
        if self._supervisor.is_abandoned:  # The engine may not have the actor's weights.
            raise KeyboardInterrupt
        self._collector.engine.wake()
        return self._supervisor.run(self._supervisor.reporting(self._until_finished(count, oldest), self._describe))

    async def _launch(self, launches: Sequence[Launch]) -> None:
        self._new_sessions += len(launches) * self._plan.samples
        for launch in launches:
            self._queue(launch, next(self._numbers))

    def _queue(self, launch: Launch, number: int) -> None:
        is_single_turn = self._collector.agents.is_single_turn(launch.prompt.row)
        launched = self._launched[number] = Launched(self._collector, launch, self._plan, number, is_single_turn)
        self._dispatcher.add(number, launched.plan.samples, launch.earlier_length)

    async def _until_finished(self, count: int, oldest: int) -> list[Launched]:
        with self.activity.timing():
            if not self._is_generating and not self._plan.is_outside_batches:
                await self._collector.agents.resume(self._plan.step - 1)
            self._is_generating = True
            if self.sends_scouts:
                self._dispatcher.send_scouts()
            needed = list(self._launched.values())[:oldest]
            while len(self._finished) < count or not set(self._finished).issuperset(needed):
                if self._rounds:
                    await self._run_round(self._rounds, runs_to_the_end=count == len(self))
                else:
                    self._deal()
                    await self._progress.wait()
                    self._progress.clear()
            chosen = list(dict.fromkeys([*needed, *self._finished]))[:count]
            await asyncio.gather(*(task for launched in chosen for task in launched.tasks.values()))
        return chosen

    async def _run_round(self, rounds: Rounds, runs_to_the_end: bool) -> None:
        joining = [0] * len(rounds.clients)
        for placement in self._deal():
            joining[placement.replica] += 1
        steps = None if runs_to_the_end and not self._dispatcher.waiting else _ROUND_STEPS
        for ending in sorted(await rounds.run([Round(count, steps) for count in joining])):
            self._note_end(self._launched[ending.group], ending.sample, ending.tokens)

    def _deal(self) -> list[Placement]:
        placements = list(self._dispatcher.deal())
        for number, index, replica in placements:
            launched = self._launched[number]
            launched.first_clocks[index] = self.estimated_steps - launched.tokens.get(index, 0)
            launched.tasks[index] = self._supervisor.start(self._run_session(launched, index, replica))
        return placements

    async def _run_session(self, launched: Launched, index: int, replica: int) -> None:
        client = self._clients[replica]
        with self.activity.session_on(replica):
            session = await launched.run_session(client, index, not self._plan.is_outside_batches)
        if self._rounds and session.error:  # It may have failed before it asked, and a round would wait for it.
            await client.generate(Request((), self._plan.sampling, 0, 0, launched.number, index))
        self._note_tokens(launched, index, sampled_tokens(session))
        if launched.is_single_turn and not self._is_generating:
            return  # It has been cut off.
        launched.begin_scoring(waits_for_siblings=self._cuts)
        if not self._rounds:
            self._note_end(launched, index, launched.tokens[index])
            if self._is_generating:
                self._deal()

    def _note_tokens(self, launched: Launched, index: int, tokens: int) -> None:
        launched.tokens[index] = tokens
        self.estimated_steps = max(self.estimated_steps, launched.first_clocks[index] + tokens)

    def _note_end(self, launched: Launched, index: int, tokens: int) -> None:
        if self._dispatcher.note_end(launched.number, index, tokens):
            self._finished.append(launched)
            self._progress.set()

    async def _removed(self, groups: list[Launched]) -> list[Launched]:
        for launched in groups:
            self._forget(launched)
            del self._launched[launched.number]
        return sorted(groups, key=lambda launched: launched.number)

    def _forget(self, launched: Launched) -> None:
        self._dispatcher.remove(launched.number)
        if launched in self._finished:
            self._finished.remove(launched)

    async def _suspend(self) -> None:
        with self.activity.timing():
            self._is_generating = False
            await self._supervisor.reporting(self._halt(), self._describe)
        # Also those that had finished, so that a run goes on from here exactly as one that resumes a checkpoint.
        for launched in [each for each in self._launched.values() if each.is_single_turn]:
            await launched.give_up()
            self._forget(launched)
            self._queue(launched.as_cut, launched.number)
            if not self._plan.records_versions:  # It has no heads.
                self.discarded_tokens += sum(launched.tokens.values())

    async def _halt(self) -> None:
        groups = list(self._launched.values())
        single_turns = {task for each in groups if each.is_single_turn for task in each.tasks.values()}
        paused = [each for each in groups if not each.is_single_turn]
        engine = self._collector.engine
        while True:
            in_flight = await self._pause(paused) if paused else 0
            single_turns = {task for task in single_turns if not task.done()}
            if not in_flight and not single_turns:
                break
            await (self._rounds.end() if self._rounds else asyncio.to_thread(engine.abort))
            await asyncio.sleep(_ABORT_SECONDS)
        if engine.rounds:  # It frees their caches, and forgets any abort.
            await engine.rounds.end()

    async def _pause(self, groups: Sequence[Launched]) -> int:
        """Returns the requests that are still with the engine."""
        in_flight, tokens = await self._collector.agents.pause()
        for launched in groups:
            for index in launched.tasks.keys() - launched.sessions.keys():
                self._note_tokens(launched, index, tokens.get(SessionId(launched.launch.prompt.uid, index), 0))
        return in_flight

    async def _cancel(self, numbers: Sequence[int]) -> list[Row]:
        groups = [self._launched[number] for number in numbers]
        await asyncio.gather(*(launched.give_up() for launched in groups))
        await self._removed(groups)
        self.discarded_tokens += sum(sum(launched.tokens.values()) for launched in groups)
        return [launched.launch.prompt.row for launched in groups]

    async def _scored(self, taken: list[Launched]) -> list[Group]:
        collector = self._collector
        ended = [launched.ended for launched in taken]
        sessions = [(each.row, each.session) for each in itertools.chain(*ended)]
        # Those that fail finish first, so they are a larger share of the taken than of the launched.
        collector.failures.check_sessions(sessions, max(len(sessions), self._new_sessions))
        self._new_sessions = 0
        scorings = asyncio.gather(*(launched.group_scoring for launched in taken if launched.group_scoring))
        await self._supervisor.reporting(
            scorings, lambda: _describe("scoring", [name for each in taken for name in each.names_in_scoring])
        )
        finishing = collector.scorer.finish(ended, collector.engine.sleep)
        scored = await self._supervisor.reporting(finishing, lambda: "the scorers that run after generation")
        await collector.agents.release([session for _, session in sessions])
        collector.failures.check_scores(scored)
        in_order = iter(scored)
        return [[next(in_order) for _ in group] for group in ended]

    def _describe(self) -> str:
        return _describe("generation", [name for each in self._launched.values() for name in each.names_generating])


def _describe(phase: str, names: list[str]) -> str:
    return f"{phase}, of {len(names)} session(s): {first_few(names)}"
