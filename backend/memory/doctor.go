package memory

import (
	"context"

	"github.com/dlock/dlock/internal/doctor"
)

func init() {
	doctor.Register("mem", func(_ context.Context, e *doctor.Exam) {
		e.Add(doctor.Danger, "local", "The lock lives in one process, and excludes no other.", "Use the URL of a server.", e.URL.String())
	})
}
