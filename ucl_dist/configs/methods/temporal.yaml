# An image's other views show nearby frames of its recording. Off CORe50, it needs stream.sources.
title: Temporal
strategies: {temporal: {}}
when:
  data.dataset=core50:
    stream: {sources: folders}
