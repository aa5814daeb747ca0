# At each task's end, average the weights with those that the last task left.
title: Merge
strategies: {merge: {}}
