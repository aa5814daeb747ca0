# MAE (He et al.): predict the pixels of masked patches. It takes ViT-S, unless you name another ViT.
title: MAE
replaces: [objective, views, optimizer]
objective: {name: mae}
model: {backbone: timm/vit_small_patch16_224, bn_views: null}
views:
  count: 1
  area: [0.2, 1]
  interpolation: bicubic
  jitter: 0
  grayscale: 0
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
optimizer: {name: adamw, lr: 1.5e-4, weight_decay: 0.05}
when:
  stream.mode=offline:
    optimizer: {schedule: cosine, warmup: 0.05}
  pretrained=False:
    model: {args: {patch_size: 4}}
    when:
      large_images:
        model: {args: {patch_size: 8}}
      photographs:
        replaces: [model.args]
