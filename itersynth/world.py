"""An invented encyclopedia, with multi-hop questions and their gold hops.

    python -m itersynth.world --out runs/world --people 5000 --min-hops 2 --max-hops 6

    Question    Who is Bako of Ashford's rival's mentor?
    Fact        Bako of Ashford: Records say the rival is Lumi of Elmwick.
    Conflict    Bako of Ashford: Gossip says the rival is Tora of Oakford.
    Namesake    Bako of Fenwick: Records say the rival is Nomi of Ashwick.
    Distractor  Riko of Ivyford: Records say the rival is Bako of Ashford.

Four options make it harder:

    --padding   … Seen with Riko of Ivyford.
    --synonyms  Bako of Ashford: No rival is on file.
                Bako of Ashford: Records say the foe is Lumi of Elmwick.
    --replaced  Lumi of Elmwick: Replaced by Zura of Bayford, whose mentor counts.
    --joins     Who is the link of Bako of Ashford's rival and Tora of Oakford's heir?

Another seed gives the same names other facts, so a model has to search and can't remember.
"""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from itersynth.files.errors import UserError
from itersynth.files.flags import flag, parse_flags, run_script
from itersynth.files.storage import file_digest, write_lines

RELATIONS = ("mentor", "rival", "patron", "heir", "neighbour", "doctor", "tailor", "landlord")
SYNONYMS = ("tutor", "foe", "sponsor", "legatee", "abutter", "medic", "clothier", "lessor")
TOWNS = [a + b for a in "Ash Elm Oak Fen Ivy Rye Yew Bay".split() for b in ("ford", "wick")]
ONSETS = [consonant + vowel for consonant in "BDFGKLMNRTVZ" for vowel in "aiou"]
ENDINGS = ("ko", "mi", "ra")
FILES = ("corpus.jsonl", "train.jsonl", "test.jsonl")

Record = dict[str, Any]


class Community(NamedTuple):
    people: list[str]
    facts: dict[tuple[str, str], tuple[str, str]]  # (person, relation) → (its word there, person)
    successors: dict[str, str]  # of those who were replaced
    links: dict[str, str]  # of each pair that a question joins

    def follow(self, person: str, chain: list[str]) -> list[Record]:
        """The hops along these relations."""
        hops: list[Record] = []
        for relation in chain:
            if successor := self.successors.get(person):  # which overturns the hop before
                hops.append(_hop(f"{relation} of {person}", f"Replaced by {successor}", person))
                person = successor

            word, answer = self.facts[person, relation]
            query = f"{relation} of {person}"
            rephrased = f"{word} of {person}"
            hops.append(_hop(query if word == relation else [query, rephrased], answer, person))
            person = answer
        return hops


def _hop(query: str | list[str], answer: str, title: str) -> Record:
    return {"query": query, "answer": answer, "title": title}


@dataclass(frozen=True, kw_only=True)
class World:
    seed: int = flag(0, "decides every fact and question", low=-math.inf)
    people: int = flag(1000, "each has eight facts", low=20)
    min_hops: int = flag(3, "the shortest chain", low=1)
    max_hops: int = flag(5, "the longest chain", low=1)
    conflicts: float = flag(0.3, "share of facts that gossip contradicts", high=1)
    padding: int = flag(0, "idle sentences in each passage")
    synonyms: float = flag(0.0, "share of facts that are filed under another word", high=1)
    replaced: float = flag(0.0, "share of people whose posts have passed to another", high=0.5)
    joins: float = flag(0.0, "share of questions that join two chains", high=1)
    train: int = flag(4000, "training questions")
    test: int = flag(500, "held-out questions")

    def generate(self) -> tuple[list[Record], ...]:
        """The corpus, the training questions and the held-out questions."""
        if self.min_hops > self.max_hops:
            raise UserError("--min-hops is above --max-hops")
        rng = random.Random(self.seed)

        # Up to 1,152 people draw on the same 144 names, which are single tokens for the tiny model.
        given = itertools.islice(names(), max(144, math.ceil(self.people / 8)))
        people = rng.sample([f"{name} of {town}" for name in given for town in TOWNS], self.people)
        corpus: list[Record] = []
        questions = []

        # Two communities with no fact between them: a held-out chain shares no hop with a training
        # one.
        cut = self.people * 3 // 4
        for split, members, count in (
            ("train", people[:cut], self.train),
            ("test", people[cut:], self.test),
        ):
            community, pages = self._community(rng, members)
            questions.append(self._questions(rng, community, split, count))
            pages += [
                (pair, f"Records say the link is {x}.") for pair, x in community.links.items()
            ]

            for title, text in pages:
                idle = [f"Seen with {other}." for other in rng.choices(members, k=self.padding)]
                corpus.append({"title": title, "text": " ".join([text, *idle])})

        rng.shuffle(corpus)  # search breaks ties by position, which must not give the truth away
        return corpus, *questions

    def _community(
        self, rng: random.Random, people: list[str]
    ) -> tuple[Community, list[tuple[str, str]]]:
        """And its pages, each a title and a text."""
        gone = int(self.replaced * len(people))
        successors = {person: rng.choice(people[gone:]) for person in people[:gone]}
        pages = []
        for person, relation in itertools.product(successors, RELATIONS):
            pages.append((person, f"Replaced by {successors[person]}, whose {relation} counts."))

        facts = {}
        for person, relation in itertools.product(people[gone:], RELATIONS):
            true, false, *_ = (other for other in rng.sample(people, 3) if other != person)
            word = SYNONYMS[RELATIONS.index(relation)] if _chance(rng, self.synonyms) else relation
            facts[person, relation] = word, true
            pages.append((person, f"Records say the {word} is {true}."))
            if word != relation:
                pages.append((person, f"No {relation} is on file."))
            if rng.random() < self.conflicts:
                pages.append((person, f"Gossip says the {relation} is {false}."))
        return Community(people, facts, successors, {}), pages

    def _questions(
        self, rng: random.Random, community: Community, split: str, count: int
    ) -> list[Record]:
        found: dict[str, Record] = {}
        for _ in range(100 * count):
            if question := self._question(rng, community):
                found.setdefault(question["question"], {"id": f"{split}-{len(found)}", **question})
            if len(found) == count:
                break

        if len(found) < count:
            raise UserError(
                f"this world has too few chains for {count} {split} questions; raise --people"
            )
        return list(found.values())

    def _question(self, rng: random.Random, community: Community) -> Record | None:
        length = rng.randint(self.min_hops, self.max_hops)
        # A relation recurs only once all are used.
        rounds = range(math.ceil(length / len(RELATIONS)))
        shuffled = [rng.sample(RELATIONS, len(RELATIONS)) for _ in rounds]
        chains = [sum(shuffled, [])[:length]]
        if length > 2 and _chance(rng, self.joins):  # the link takes the last hop's place
            middle = rng.randrange(1, length - 1)
            chains = [chains[0][:middle], chains[0][middle:-1]]

        phrases = []
        ends = []
        hops = []
        for chain in chains:
            person = rng.choice(community.people)
            phrases.append(person + "".join(f"'s {relation}" for relation in chain))
            hops += community.follow(person, chain)
            ends.append(hops[-1]["answer"])

        if community.successors.keys() & ends:  # no search on the way would have shown that
            return None
        asked = " and ".join(phrases)
        if len(chains) > 1:
            asked = f"the link of {asked}"
            pair = " and ".join(ends)
            link = community.links.setdefault(pair, rng.choice(community.people))
            hops.append(_hop(f"link of {pair}", link, pair))
        return {"question": f"Who is {asked}?", "answer": hops[-1]["answer"], "hops": hops}

    def write(self, folder: Path) -> Path:
        for name, records in zip(FILES, self.generate(), strict=True):
            write_lines(folder / name, records)
        return folder


def _chance(rng: random.Random, share: float) -> bool:
    """An option that is off draws no number, so it changes nothing else in the world."""
    return share > 0 and rng.random() < share


def world_file(cache_dir: Path, name: str) -> Path:
    """The default world's corpus, train or test file, generated on first use."""
    folder = cache_dir.expanduser() / "worlds" / file_digest(Path(__file__))[:16]
    if not all((folder / file).exists() for file in FILES):
        World().write(folder)
    return folder / f"{name}.jsonl"


def names() -> Iterator[str]:
    """Bako, Biko, …, then Bakoko and so on without end."""
    for syllables in itertools.count(1):
        for ending in itertools.product(ENDINGS, repeat=syllables):
            yield from (onset + "".join(ending) for onset in ONSETS)


@dataclass(frozen=True, kw_only=True)
class WorldFlags(World):
    out: str = flag("runs/world", "folder for corpus.jsonl, train.jsonl and test.jsonl")


def main() -> None:
    world = WorldFlags(**parse_flags(WorldFlags, __doc__))
    if taken := [name for name in FILES if Path(world.out, name).exists()]:
        raise UserError(f"{world.out} already holds {taken[0]}; choose another --out")
    print(f"Wrote {', '.join(FILES)} to {world.write(Path(world.out))}")


if __name__ == "__main__":
    run_script(main)
