# RML+UCCH on NUS-WIDE with the published values: 186,577 rows; views of 4096 and 1000 columns.
# Run on generated data of this shape only; no accuracy is claimed.
method:
  name: ucch
  preset: paper
  bits: 32
  alpha: 0.9
  shift: 1
data:
  path: data/nuswide  # a folder with one file per view, and one of multi-hot labels
  views: [image, text]
  labels: labels
  holdout: 0.011255  # 2,100 queries
