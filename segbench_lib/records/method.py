"""Constants of the method, which training follows and which the forecast and the report rely on."""

# A step timed alone may read this many times shorter than in a window before the timer is doubted.
TIMER_SLACK = 2.0
# The fewest queries that bound each percentile at 99% confidence, by MLPerf Inference's early-stopping rule.
LEAST_QUERIES = {50: 10, 90: 64, 99: 662}
MOST_QUERIES = 1000
WARM_UP_QUERIES = 10
MISSED_SHARE = 0.01  # of their frames, that sustained cameras may have late
RESIDENT_SHARE = 0.25  # of a card's memory, that the frames may take; the rest is left to the network
STUDY_CLASSES = 20  # for work that has no data of the user's: screenings, sweeps and the doctor
STOCK = "stock"  # the label of the candidate that follows the vendor's guide and nothing else
