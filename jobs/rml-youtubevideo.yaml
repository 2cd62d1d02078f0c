# RML on YoutubeVideo with the paper's values: 101,499 rows; views of 512, 647 and 838 columns.
# Run on generated data of this shape only; no accuracy is claimed.
method:
  name: rml
  preset: paper
  n_clusters: 31
  p: 0.25
  r: 0.25
data:
  path: data/Video-3V.mat
train:
  steps: 200000
