package testbed

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"
)

const (
	clusterSlots   = 16384
	clusterMasters = 3
)

func (s *Setup) formCluster(ctx context.Context) error {
	for i, n := range s.Nodes {
		err := n.redis(ctx, "CLUSTER", "SET-CONFIG-EPOCH", n.id).Err()
		if i < clusterMasters {
			first, last := i*clusterSlots/clusterMasters, (i+1)*clusterSlots/clusterMasters-1
			err = errors.Join(err, n.redis(ctx, "CLUSTER", "ADDSLOTSRANGE", first, last).Err())
		}
		for _, peer := range s.Nodes[:i] {
			err = errors.Join(err, n.redis(ctx, "CLUSTER", "MEET", peer.host.ip(), peer.ports[0], peer.ports[1]).Err())
		}
		if err != nil {
			return err
		}
	}
	return each(ctx, s.Nodes[clusterMasters:], (*Node).followMaster)
}

// followMaster makes the node a replica, and waits until it could be promoted.
func (n *Node) followMaster(ctx context.Context) error {
	s := n.setup
	id, err := s.Nodes[n.id-1-clusterMasters].redis(ctx, "CLUSTER", "MYID").Text()
	if err != nil {
		return err
	}
	if err := poll(ctx, func(ctx context.Context) error { return n.redis(ctx, "CLUSTER", "REPLICATE", id).Err() }); err != nil {
		return err
	}
	return poll(ctx, func(ctx context.Context) error {
		if field(n.redis(ctx, "INFO", "replication").String(), "master_link_status") != "up" {
			return errors.New("it does not follow its master")
		}
		for _, voter := range s.Nodes[:clusterMasters] {
			if known, err := voter.redis(ctx, "CLUSTER", "REPLICAS", id).Slice(); len(known) == 0 {
				return errors.Join(err, fmt.Errorf("%s does not know it as a replica", voter.Name))
			}
		}
		return nil
	})
}

func (s *Setup) clusterSettled(ctx context.Context) error {
	return each(ctx, healthy(s.Nodes), func(n *Node, ctx context.Context) error {
		info, err := n.redis(ctx, "CLUSTER", "INFO").Text()
		if err == nil && field(info, "cluster_state") != "ok" {
			return errors.New("the cluster is down")
		}
		return err
	})
}

// Owner returns the Cluster master that serves key.
func (s *Setup) Owner(ctx context.Context, key string) (*Node, error) {
	err := errors.New("no master is healthy")
	for _, n := range healthy(s.Nodes) {
		if err = n.redis(ctx, "EXISTS", key).Err(); err == nil {
			return n, nil
		}
		if _, moving := redis.IsAskError(err); moving {
			return n, nil
		}
	}
	return nil, fmt.Errorf("find the owner of %q: %w", key, err)
}

// MoveSlot moves the Cluster slot of key to the next master, as a resharding
// does. If midway is not nil, it is called while the slot is migrating and one
// of its keys has moved.
func (s *Setup) MoveSlot(ctx context.Context, key string, midway func()) error {
	from, err := s.Owner(ctx, key)
	if err != nil {
		return err
	}
	to, third := s.Nodes[from.id%3], s.Nodes[(from.id+1)%3]
	slot, err1 := from.redis(ctx, "CLUSTER", "KEYSLOT", key).Int()
	fromID, err2 := from.redis(ctx, "CLUSTER", "MYID").Text()
	toID, err3 := to.redis(ctx, "CLUSTER", "MYID").Text()
	if err := errors.Join(err1, err2, err3); err != nil {
		return err
	}
	if err := errors.Join(
		to.redis(ctx, "CLUSTER", "SETSLOT", slot, "IMPORTING", fromID).Err(),
		from.redis(ctx, "CLUSTER", "SETSLOT", slot, "MIGRATING", toID).Err(),
	); err != nil {
		return err
	}
	moved, err := migrate(ctx, from, to, slot, 1)
	if err == nil && midway != nil {
		midway()
	}
	for moved && err == nil {
		moved, err = migrate(ctx, from, to, slot, 100)
	}
	if err != nil {
		return err
	}
	for _, n := range []*Node{to, from, third} {
		if err := n.redis(ctx, "CLUSTER", "SETSLOT", slot, "NODE", toID).Err(); err != nil {
			return err
		}
	}
	return nil
}

// migrate moves up to limit keys of a slot, and reports whether there were any.
func migrate(ctx context.Context, from, to *Node, slot, limit int) (bool, error) {
	keys, err := from.redis(ctx, "CLUSTER", "GETKEYSINSLOT", slot, limit).Slice()
	if err != nil || len(keys) == 0 {
		return false, err
	}
	cmd := []any{"MIGRATE", to.host.ip(), to.ports[0], "", 0, 5000}
	if user, password := redisLogin(to); user != "" {
		cmd = append(cmd, "AUTH2", user, password)
	}
	return true, from.redis(ctx, slices.Concat(cmd, []any{"KEYS"}, keys)...).Err()
}
