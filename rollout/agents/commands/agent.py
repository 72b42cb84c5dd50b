"""An agent that starts a command for each session."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout.agents.commands.entry import Command
from rollout.agents.commands.process import run_process
from rollout.agents.commands.variables import RESULT_FILE, variables_for
from rollout.agents.episode import Episode
from rollout.content import with_pictures_as
from rollout.json_values import to_json_value
from workers.media.picture import Picture

_RESULT_FIELDS = ("score", "stop_reason", "metadata")


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class CommandAgent:
    command: Command

    async def run(self, episode: Episode) -> dict[str, Any]:
        """The result has a file of its own. What the command prints may be the model's words, and a made-up score."""
        command = self.command
        with tempfile.TemporaryDirectory(prefix="lockstep-agent-") as scratch:
            result_file = Path(scratch, "result.json")
            variables = variables_for(episode, command.variables, result_file)
            ended = await run_process(command.words, command.folder, variables, _row_as_json(episode))
            if ended.exit_code == 0:
                return {"stop_reason": _limit_reached(episode)} | _read_result(result_file)
        if stop_reason := _limit_reached(episode):
            metadata = {"exit_code": ended.exit_code, "last_output": ended.last_output}
            return {"stop_reason": stop_reason, "metadata": metadata}
        failure = CommandFailed(f"the command exited with code {ended.exit_code}.")
        failure.add_note(f"The end of its output:\n{ended.last_output}" if ended.last_output else "It printed nothing.")
        raise failure


def _limit_reached(episode: Episode) -> str | None:
    """Frameworks raise at a full context, and some at a reply that was cut. Were those failures, length had no cost."""
    generator = episode.generator
    if generator.out_of_room and episode.trajectories:
        return generator.out_of_room.stop_reason
    return "finish_length" if generator.reached_limit else None


def _row_as_json(episode: Episode) -> bytes:
    row = episode.row
    fields = {
        "messages": episode.openai_messages,
        "data_source": row.data_source,
        "ground_truth": row.ground_truth,
        "extra_info": dict(row.extra_info),
        "columns": dict(row.columns),
        "uid": episode.id.uid,
        "session_id": episode.id.session_id,
        "validating": episode.validating,
    }
    return f"{json.dumps(to_json_value(with_pictures_as(fields, Picture.data_url)))}\n".encode()


def _read_result(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise CommandFailed(f"{RESULT_FILE} is not valid JSON: {error}.") from None
    if not isinstance(result, dict) or not result.keys() <= set(_RESULT_FIELDS):
        raise CommandFailed(f"{RESULT_FILE} must hold an object with any of {', '.join(_RESULT_FIELDS)}.")
    return result
