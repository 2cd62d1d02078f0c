# DRUMVC on NoisyMNIST, half aligned: 30,000 rows; views of 784 and 784 columns.
# Run on generated data of this shape only; no accuracy is claimed.
# For the incomplete protocol add simulate.aligned=1 simulate.complete=0.5.
method:
  name: drumvc
data:
  path: data/NoisyMNIST.mat
simulate:
  aligned: 0.5
