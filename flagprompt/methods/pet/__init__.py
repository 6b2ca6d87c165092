"""PET and iPET (Schick and Schütze, 2021): an ensemble of cloze teachers, distilled into one student."""
