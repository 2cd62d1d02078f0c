# UCCH on Wiki, whose 693 test rows query the 2,173 training rows: views of 128 and 10 columns.
method:
  name: ucch
  bits: 32
data:
  path: data/wikiData.mat
