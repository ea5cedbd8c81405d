"""What a step does, where and when: pure functions of the seed and the lengths, with no torch."""
