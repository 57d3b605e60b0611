package redlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dlock/dlock/internal/ability"
	"github.com/dlock/dlock/internal/outage"
)

var _ ability.Purger = (*store)(nil)

// Purge needs every node, where other calls make do with a majority.
func (s *store) Purge(ctx context.Context) (err error) {
	// A probe that is still on its way would store the restart guard's key again.
	probing, cancel := context.WithTimeout(ctx, outage.Limit)
	defer cancel()
	for waiting := true; waiting && s.hasUnprobed(); {
		waiting = outage.Sleep(probing, 10*time.Millisecond)
	}
	for _, n := range s.nodes {
		if failed := n.Purge(ctx); failed != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", n.addr, failed))
		}
	}
	return err
}

func (s *store) hasUnprobed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.nodes, func(n *node) bool { return !n.admitted })
}
