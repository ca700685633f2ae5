# A scheduler that takes the vehicles with the largest product of SNR and sojourn time.
#
#   sojourn run --set scheduler.name=examples/extending/snr_scheduler.py:SnrSojourn

import numpy as np
from sojourn.scheduler import Offer, Plan


class SnrSojourn:
    def schedule(self, offer: Offer) -> Plan:
        window_s = offer.window_s()  # until each vehicle leaves, or the round's deadline comes
        able = np.flatnonzero(offer.steps_within(window_s))  # those with time to train
        snr = 10 ** (offer.snr_db[able] / 10)
        best_first = np.argsort(-snr * offer.sojourn_s[able], kind="stable")
        # The round takes as many of these rows as it has slots, and books their uploads.
        return Plan(able[best_first], window_s)
