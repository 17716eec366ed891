"""Teaching a student: a teacher's stored targets, and the student's own replies."""
