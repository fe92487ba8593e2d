"""All the guessing, from a folder to its spec. A guess leaves a note; a real doubt stops, with the settings to try.

layout.py makes the Layout, with
    roles.py              which pictures are masks
    grouping.py           which files show the same frame
    pairing.py            which of those are its image and its mask
    ambiguity.py          whether another file could be the mask
    mask_pairs.py         masks that are stacks, parts to merge, or numbered folder by folder
    given_splits.py       the splits that came with the data
    names.py              what the words in a path mean
frames.py makes the FrameSpec, with
    depth.py              the scale of images with more than 8 bits
classes.py makes the ClassSpec, with
    mask_statistics.py    what all masks hold; blur.py measures a single one
    encoding.py           whether the values are ids, colours or two tones
    class_tables.py       the tables that name classes; table_rows.py parses their lines
"""
