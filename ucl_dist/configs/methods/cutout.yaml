# Cutout (DeVries and Taylor): paint out a square of each training view.
title: Cutout
views: {augmentations: {cutout: {}}}
