"""A `recall` tool, with which IterSynth can get back what its summary dropped.

It needs only the installed library. Copy this file, and give both pieces to any call:

    from recall import recall, with_recall

    itersynth.evaluate(model=…, data=…, corpus=…, agent=with_recall, tools=["search", recall])

A real model learns of the tool from its docstring. docs/results.md measures what it gains.
"""

from contextvars import ContextVar

from itersynth.agents import Player, itersynth
from itersynth.episode import Episode, Turn

# Many episodes run at once and share the tool. Each sees its own value of this.
EPISODE: ContextVar[Episode] = ContextVar("episode")


async def with_recall(player: Player) -> str | None:
    EPISODE.set(player.episode)
    return await itersynth(player)


# It is async so that it runs in the episode's own context. A plain function would get a thread's.
async def recall(query: str) -> str:
    """show again the results of your earlier search or visit that best matches the query"""
    words = query.casefold().split()

    def match(turn: Turn) -> int:
        """A word counts once for being in the request, and once for being in the results."""
        texts = request_of(turn), turn.observation
        return sum(word in text.casefold() for word in words for text in texts)

    earlier = [turn for turn in EPISODE.get().turns if request_of(turn) and match(turn)]
    if not earlier:
        return "No results."

    best = max(reversed(earlier), key=match)  # of equals, the latest
    # Results often make sense only beside what was asked.
    return f"For {request_of(best)}:\n{best.observation}"


def request_of(turn: Turn) -> str:
    """What a turn searched for or opened, if anything."""
    asked = []
    for call in turn.action.calls if turn.action else []:
        if call.name in ("search", "scholar"):
            asked += call.arguments["query"]
        elif call.name == "visit":
            asked += call.arguments["url"]
    return "; ".join(asked)
