"""What the scripts stand on, in folders by job.

All source imports `nanopause.model`, `nanopause.train` and so on. In a clone those are one-line forwarders to the files
at the root. A wheel has the root's files in their place. Either way each class exists once.
"""
