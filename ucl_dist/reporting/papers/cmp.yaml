# 45,000 images are seen once, with 900,000 backward crops. Published figures are means of three seeds.
source: Cignoni et al., 2025
# The run's own scores after each task are cut to a glance. The last encoder is then scored on all images.
words: [train.precision=fp32, eval.bank_per_class=10, eval.test_per_class=5]
protocol: multi_view
scoring: ["eval.protocols=[multi_view,adam_linear]", eval.bank_per_class=null, eval.test_per_class=null]
departures: [order, held_out]
notes:
  order: The classes come in another order than theirs.
  held_out: Their probe stops on the tenth of the images that the stream lacks, and ours on a tenth of all images.
  size: Our crops are 16 px, where theirs are patches of 16 px enlarged to 32. That is a quarter of the arithmetic.
datasets:
  cifar100: {words: [cifar100_cmp], images: {stream: 45000, test: 10000}}
methods:
  simsiam: {words: [simsiam, cmp, views.blur_radius=6], published: [30.2 ± 0.7]}
  byol: {words: [byol, cmp, views.blur_radius=6], published: [34.6 ± 0.7]}
  mcc_muon: {words: [mcc_muon, data.size=16], departures: [size]}
