package redisnode

import (
	"context"
	"errors"
	"strconv"

	"golang.org/x/sync/errgroup"
)

// Check returns nil if every master accepts a write, and min_replicas acknowledge it.
// It leaves nothing. Only a lock can show that restart_guard's time is over, so with
// that set it returns [errors.ErrUnsupported].
func (n *Node) Check(ctx context.Context) error {
	if n.cfg.RestartGuard > 0 {
		return errors.ErrUnsupported
	}
	names, err := n.nameOnEachMaster(ctx)
	if err != nil {
		return err
	}
	var masters errgroup.Group
	for _, name := range names {
		masters.Go(func() error {
			_, err := n.Run(ctx, plainRecords, name, strconv.Itoa(n.cfg.MinReplicas), "ping")
			return err
		})
	}
	return masters.Wait()
}

// nameOnEachMaster fails if a slot that a name could have is without a master.
func (n *Node) nameOnEachMaster(ctx context.Context) (map[*server]string, error) {
	tags := []string{"0"}
	if n.keys.cluster {
		tags = slotTags()[:]
	}
	names := map[*server]string{}
	for _, tag := range tags {
		name := "{" + tag + "}"
		s, err := n.route(ctx, Op{Name: name})
		if err != nil {
			return nil, err
		}
		names[s] = name
	}
	return names, nil
}
