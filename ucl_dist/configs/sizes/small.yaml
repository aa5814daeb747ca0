# A narrow network and fewer crops: learns something on two CPU cores in minutes.
data: {size: 64, per_class: 1000}
stream: {epochs: 10}
views: {count: 8}
model: {width: 16, blocks: 1, projector_hidden: 512, projector_dim: 128, predictor_hidden: 64}
when:
  cifar_stem:  # which never halves the image before the first stage
    data: {size: 24}
