"""Turns each candidate's `CandidateEvidence` into a verdict (docs/gate.md)."""
