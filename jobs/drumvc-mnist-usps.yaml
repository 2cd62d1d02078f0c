# DRUMVC on MNIST-USPS, half aligned: 5,000 rows; views of 784 and 784 columns.
# For the incomplete protocol add simulate.aligned=1 simulate.complete=0.5.
method:
  name: drumvc
data:
  path: data/MNIST_USPS.mat
simulate:
  aligned: 0.5
