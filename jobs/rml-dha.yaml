# RML on DHA with the paper's values: 483 rows; views of 110 and 6144 columns.
# Run on generated data of this shape only; no accuracy is claimed.
method:
  name: rml
  preset: paper
  n_clusters: 23
  p: 0.25
  r: 0.25
data:
  path: data/DHA.mat
train:
  steps: 800
