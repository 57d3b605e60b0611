package etcd

import (
	"context"
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/dlock/dlock/internal/merge"
)

// maxListings is large, because all who ask for one name share one listing.
const maxListings = 1 << 12

// guarded applies op if the conditions hold, and says if they did.
func (s *store) guarded(ctx context.Context, op *pb.RequestOp, conditions ...*pb.Compare) (bool, error) {
	reply, err := s.cluster.Txn(ctx, &pb.TxnRequest{Compare: conditions, Success: []*pb.RequestOp{op}})
	return reply.GetSucceeded(), err
}

// sendRemovals deletes keys, and tells each caller whether its key was there.
func (s *store) sendRemovals(calls []*merge.Call[string, bool]) {
	if c := calls[0]; len(calls) == 1 { // a plain request costs etcd less
		reply, err := s.cluster.Delete(s.cluster.Context(), removeOp(c.Req).GetRequestDeleteRange())
		c.Res, c.Err = reply.GetDeleted() > 0, err
		return
	}
	ops := make([]*pb.RequestOp, len(calls))
	for i, c := range calls {
		ops[i] = removeOp(c.Req)
	}
	for i, o := range s.cluster.Commit(s.cluster.Context(), ops, nil) {
		calls[i].Res, calls[i].Err = o.GetResponseDeleteRange().GetDeleted() > 0, o.Err
	}
}

// sendListings reads whole directories, each once however many ask for it.
func (s *store) sendListings(calls []*merge.Call[string, *listing]) {
	askers := map[string][]*merge.Call[string, *listing]{}
	for _, c := range calls {
		askers[c.Req] = append(askers[c.Req], c)
	}
	dirs := slices.Collect(maps.Keys(askers))
	ops, seen := make([]*pb.RequestOp, len(dirs)), make([]int64, len(dirs))
	for i, dir := range dirs {
		ops[i], seen[i] = listOp(dir, 0), s.watchOf(dir).rev()
	}
	for i, o := range s.cluster.Commit(s.cluster.Context(), ops, nil) {
		var list *listing
		if o.Err == nil {
			list = newListing(dirs[i], o.Rev, o.GetResponseRange())
			s.repairWatch(list, seen[i])
		}
		for _, c := range askers[dirs[i]] {
			c.Res, c.Err = list, o.Err
		}
	}
}

// list reads the directories as of now. With an error, it returns those it got.
func (s *store) list(ctx context.Context, dirs ...string) (map[string]*listing, error) {
	type answer struct {
		list *listing
		err  error
	}
	answers := make(chan answer, len(dirs))
	for _, dir := range dirs {
		s.listings.Go(ctx, dir, merge.InTurn, func(list *listing, err error) { answers <- answer{list, err} })
	}
	lists := make(map[string]*listing, len(dirs))
	var err error
	for range dirs {
		select {
		case a := <-answers:
			if a.err != nil {
				err = a.err
			} else {
				lists[a.list.dir] = a.list
			}
		case <-ctx.Done():
			return lists, ctx.Err()
		}
	}
	return lists, err
}
