package zookeeper

import (
	"context"

	"github.com/dlock/dlock/internal/doctor"
)

func init() {
	doctor.Register("zookeeper", examine)
	doctor.Register("zk", examine)
}

func examine(_ context.Context, e *doctor.Exam) {
	e.CheckTTL("Ask for a ttl from minSessionTimeout to maxSessionTimeout (2 to 20 ticks by default), or change those in zoo.cfg.")
}
