"""From a user's files or arrays to batches.

opening.py            the way in: a path → a Reader (reader.py), which is in readers/ or shards/
readers/              users' files: formats, which array has which role, joins
shards/               mvdist's own format, and packing into it
arrays.py             arrays in memory → MultiViewData (views.py), validated
rows.py               RowInfo: all that is known of rows apart from their features; with ids.py and labels.py
text_arrays.py        ids in NumPy's files
gaps.py               filling scattered blanks
source.py             rows in blocks, for random access; matching.py fits them to a model
annotated.py          a source with labels or masks that were given in Python
dataset.py, splits.py a job's training, validation and test rows; simulate.py corrupts them
remote.py             a worker's stand-in for a data set whose table stays with the driver
loader/               batches
"""
