package etcd

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/dlock/dlock/internal/ability"
)

// purgePage is small, because each key comes with its value. With KeysOnly, etcd 3.7
// would leave out its lease too.
const purgePage = 16

var _ ability.Purger = (*store)(nil)

// Purge also ends the leases that it leaves empty. One that had no key is out of its
// sight, and expires.
func (s *store) Purge(ctx context.Context) error {
	if err := ability.CheckScratch(s.prefix); err != nil {
		return err
	}
	for {
		page, err := s.cluster.Range(ctx, &pb.RangeRequest{Key: []byte(s.prefix), RangeEnd: prefixEnd(s.prefix), Limit: purgePage})
		if err != nil || len(page.Kvs) == 0 {
			return err
		}
		var deletions []*pb.RequestOp
		leases := map[int64]bool{}
		for _, kv := range page.Kvs {
			deletions, leases[kv.Lease] = append(deletions, deleteOp(string(kv.Key))), true
		}
		for _, o := range s.cluster.Commit(ctx, deletions, nil) {
			if o.Err != nil {
				return o.Err
			}
		}
		for id := range leases {
			s.expiries.revokeIfEmpty(ctx, id)
		}
	}
}
