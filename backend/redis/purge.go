package redis

import (
	"context"

	"github.com/dlock/dlock/internal/ability"
)

var _ ability.Purger = (*store)(nil)

func (s *store) Purge(ctx context.Context) error { return s.node.Purge(ctx) }
