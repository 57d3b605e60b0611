package cluster

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// GrantFixed returns a lease that is not the client's own, and is never renewed.
// ttl is in whole seconds.
func (c *Cluster) GrantFixed(ctx context.Context, ttl time.Duration) (id int64, err error) {
	err = c.call(ctx, func(ctx context.Context, l *link) error {
		reply, err := l.leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(ttl / time.Second)})
		id = reply.GetID()
		return err
	})
	return id, err
}

// KeysOn lists the keys of a lease, as they were at some time. One that is gone has none.
func (c *Cluster) KeysOn(ctx context.Context, id int64) (keys [][]byte, err error) {
	err = c.call(ctx, func(ctx context.Context, l *link) error {
		reply, err := l.leases.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id, Keys: true}, anySize)
		keys = reply.GetKeys()
		return err
	})
	return keys, err
}

// Revoke ends a lease, and deletes its keys.
func (c *Cluster) Revoke(ctx context.Context, id int64) error {
	return c.call(ctx, func(ctx context.Context, l *link) error {
		_, err := l.leases.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id})
		return err
	})
}
