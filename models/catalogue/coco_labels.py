"""The names of COCO's categories by id, for models whose files carry none. ??? is an unused id."""

_NAMES = """
background, person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, ???, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant,
bear, zebra, giraffe, ???, backpack, umbrella, ???, ???, handbag, tie, suitcase, frisbee, skis,
snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard,
tennis racket, bottle, ???, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich,
orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, ???,
dining table, ???, ???, toilet, ???, tv, laptop, mouse, remote, keyboard, cell phone, microwave,
oven, toaster, sink, refrigerator, ???, book, clock, vase, scissors, teddy bear, hair drier,
toothbrush
"""

# With its gaps empty, the list fits models of 90 classes and models of 80.
COCO_LABELS = tuple(name.strip().strip("?") for name in _NAMES.split(","))
