# LoRA (Hu et al.): freeze the backbone and train low-rank adapters, which are merged into each saved encoder.
title: LoRA
strategies: {lora: {}}
