"""Tables that users own, in files or databases, as Arrow data. Independent of logs and policies.

To add a kind of source, implement `base.TableSource` and select it in `factory.create_source`.
"""
