package redisnode

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// Bulk runs many operations, without waiting behind Do. It calls done for each,
// from several goroutines. It returns early if ctx ends, or if one master lags
// far behind another, so done can be called after that.
func (n *Node) Bulk(ctx context.Context, ops []Op, done func(i int, r Reply, err error)) {
	routes := map[*server][]int{}
	for i, op := range ops {
		if to, err := n.route(ctx, op); err != nil {
			done(i, Reply{}, err)
		} else {
			routes[to] = append(routes[to], i)
		}
	}
	finished := make(chan bool, len(routes)) // whether the master answered
	for to, indexes := range routes {
		go func() {
			var answered atomic.Bool
			var batches errgroup.Group
			batches.SetLimit(bulkLanes)
			for batch := range slices.Chunk(indexes, batchLimit) {
				batches.Go(func() error {
					calls, late := make([]*call, len(batch)), ctx.Err()
					for k, i := range batch {
						calls[k] = &call{Req: ops[i], Err: late}
					}
					if late == nil {
						to.send(calls)
					}
					for k, i := range batch {
						if done(i, calls[k].Res, calls[k].Err); calls[k].Err == nil {
							answered.Store(true)
						}
					}
					return nil
				})
			}
			_ = batches.Wait() // errors went to done
			finished <- answered.Load()
		}()
	}
	var enough <-chan time.Time
	for range routes {
		select {
		case answered := <-finished:
			if answered { // one that fails at once must not cut the others short, round after round
				enough = time.After(n.cfg.TTL / 12)
			}
		case <-enough:
			return
		case <-ctx.Done():
			return
		}
	}
}

// Gather is Bulk, with the replies in the order of the operations. With an error,
// those that did not come are zero.
func (n *Node) Gather(ctx context.Context, ops []Op) ([]Reply, error) {
	var mu sync.Mutex
	replies, missing, failure := make([]Reply, len(ops)), len(ops), errors.New("redis: no answer")
	n.Bulk(ctx, ops, func(i int, reply Reply, err error) {
		mu.Lock()
		defer mu.Unlock()
		if replies[i] = reply; err != nil {
			failure = err
		} else {
			missing--
		}
	})
	mu.Lock()
	defer mu.Unlock()
	if missing == 0 {
		return replies, nil
	}
	return slices.Clone(replies), failure
}
