"""Writes the quickstart's data: requests for a sentence that starts with a given word. No word is in both files."""

import random
from pathlib import Path

from trainer.prepare.rows import asking, write_rows

SYSTEM = {"role": "system", "content": "Be brief."}
REQUEST = 'Write a very short sentence. Its first word must be "{}".'
VALIDATION_ROWS = 64
WORDS = """
    actors airplanes anchors ants apples arrows artists babies bakers balloons bananas barns baskets bats beaches beans
    bears beavers beds bees bells berries bicycles birds blankets boats bones books boots bottles boxes branches bricks
    bridges brooms brushes bubbles buses butterflies buttons cakes camels cameras candles cards carpets carrots cars
    castles cats caves chairs cherries chickens cities clocks clouds clowns coats coins comets computers cookies cooks
    cows crabs crayons crows cups curtains dancers dentists deserts desks diamonds doctors dogs dolls dolphins donkeys
    doors dragons dreams drivers drums ducks eagles eggs elephants engines farmers feathers fences fields flags flowers
    flutes forests forks fountains foxes friends frogs games gardens gates ghosts giants gifts giraffes gloves goats
    grapes guitars hammers harbors hats hills horses hospitals hotels houses insects islands jackets jokes judges
    kettles keys kings kitchens kites kittens knights ladders lakes lamps leaves lemons letters libraries lions lizards
    magnets maps markets meadows mirrors monkeys mountains movies museums mushrooms needles neighbors nests newspapers
    nurses oceans onions oranges ovens owls painters pandas parents parks parrots peaches pears pencils penguins pianos
    pigs pillows pilots pirates planets plates poets ponds potatoes pumpkins puppies puzzles queens rabbits radios
    rainbows ribbons rivers roads robots rockets roofs ropes roses sailors sandwiches schools scientists seeds shadows
    sharks shells ships shoes singers snails snakes socks soldiers songs spiders spoons squirrels stairs stars stones
    stories storms streets students swans tables teachers tents tigers tomatoes tourists towels towers toys tractors
    trains trees trucks tunnels turtles umbrellas valleys villages violins volcanoes wagons walls waves whales wheels
    windows wings wizards wolves worms writers zebras
"""


def make(folder: Path) -> None:
    words = WORDS.split()
    random.Random(0).shuffle(words)
    for name, own in [("test", words[:VALIDATION_ROWS]), ("train", words[VALIDATION_ROWS:])]:
        rows = [([SYSTEM, *asking(REQUEST.format(word))], word) for word in own]
        write_rows(folder / f"{name}.jsonl", "sentences", rows)
