# Score and save an average of the recent weights (Polyak and Juditsky). Training is unchanged.
title: Averaged
strategies: {average: {}}
