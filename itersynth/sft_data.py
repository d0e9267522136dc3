"""The episodes that SFT trains on. They stay in their files, and a step reads only its own."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from itersynth.episode import Episode, parse_episode, scan_episodes
from itersynth.filtering import is_usable, remove_unsupported
from itersynth.parsing import split_thinking
from itersynth.storage import FORMAT, digest, file_digest, read_json, write_json


def survey(files: Sequence[Path], limit: int, cache_dir: Path) -> dict[str, Any]:
    """Where the usable episodes lie, and what they are like. It is stored, so that a resumed run need not look."""
    fingerprint = digest([file_digest(path) for path in files])
    stored = cache_dir.expanduser() / "indexes" / f"sft-{digest(fingerprint, limit)[:24]}-v{FORMAT}.json"
    if not stored.exists():
        episodes = (((n, start), e) for n, path in enumerate(files) for start, e in scan_episodes(path))
        write_json(stored, _survey(episodes, limit) | {"fingerprint": fingerprint})
    return read_json(stored)


def _survey(episodes: Iterable[tuple[tuple[int, int], Episode]], limit: int) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    places, thinks = [], False
    agents: dict[str, None] = {}  # in the order in which they come
    prompts: dict[str, None] = {}
    for place, episode in episodes:
        if not is_usable(episode, counts):
            continue
        places.append(place)
        agents[episode.agent] = prompts[episode.prompts] = None
        if not thinks:
            remove_unsupported(episode)  # it may leave no thinking
            thinks = any(split_thinking(turn.response)[0] for turn in episode.turns)
        if len(places) == limit:
            break
    return {"places": places, "counts": counts, "thinking": thinks, "agent": list(agents), "prompts": list(prompts)}


def read_batch(files: Sequence[Path], places: Iterable[Sequence[int]]) -> list[Episode]:
    episodes = []
    for number, start in places:
        with files[number].open("rb") as file:
            file.seek(start)
            episodes.append(parse_episode(file.readline(), f"{files[number]}, byte {start}"))
    return episodes
