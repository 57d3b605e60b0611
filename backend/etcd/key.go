package etcd

import (
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/dlock/dlock/backend"
)

// mark is appended to a ticket's key to name the key that asks its holder to
// let go. It is on the holder's lease, so a renewal finds it at no cost.
const mark = "/revoked"

// These follow the prefix. No escaped name ends in "%", so under no prefix is either
// the directory of a name.
const (
	recordsDir = "%records%/"
	sealsDir   = "%seals%/"
)

// unfit keeps one name's directory out of another's.
func unfit(r rune) bool { return r == '/' }

// dir is what the keys of a name start with.
func (s *store) dir(name string) string { return s.prefix + backend.EscapeName(name, unfit) + "/" }

func (s *store) key(t backend.Ticket) string { return s.dir(t.Name) + t.ID }

func (s *store) recordKey(name string) string {
	return s.prefix + recordsDir + backend.EscapeName(name, unfit)
}

// spareKey is one that the user has rights to, and that no ticket has.
func spareKey(prefix string) string { return prefix + "%" }

// idIn returns the ID of a key that lies directly in dir. A deeper key is a mark
// or belongs to a longer prefix, and has no place in this queue.
func idIn(dir string, key []byte) (string, bool) {
	id := string(key[len(dir):])
	return id, !strings.Contains(id, "/")
}

func prefixEnd(prefix string) []byte { return []byte(clientv3.GetPrefixRangeEnd(prefix)) }

func getOp(key string) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte(key)}}}
}

// listOp reads up to limit keys of dir, or all if it is zero.
func listOp(dir string, limit int64) *pb.RequestOp {
	list := &pb.RangeRequest{Key: []byte(dir), RangeEnd: prefixEnd(dir), Limit: limit}
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: list}}
}

func putOp(key string, value []byte, lease int64) *pb.RequestOp {
	put := &pb.PutRequest{Key: []byte(key), Value: value, Lease: lease}
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}}
}

// rewriteOp changes the value of key, and leaves it on whichever lease it is.
func rewriteOp(key string, value []byte) *pb.RequestOp {
	op := putOp(key, value, 0)
	op.GetRequestPut().IgnoreLease = true
	return op
}

// moveOp puts the key that was created at rev on a lease, with its mark if it has
// one. It fails if the key is on a later lease, or a move that was delayed could take
// it back to one that is no longer renewed.
func moveOp(key string, rev, lease int64) *pb.RequestOp {
	put := putOp(key, nil, lease)
	put.GetRequestPut().IgnoreValue = true
	notLater, marked := onLease(key, lease+1), createdAt(key+mark, 0)
	notLater.Result, marked.Result = pb.Compare_LESS, pb.Compare_GREATER
	moveMark := &pb.TxnRequest{Compare: []*pb.Compare{marked}, Success: []*pb.RequestOp{putOp(key+mark, nil, lease)}}
	return txnOp(&pb.TxnRequest{Compare: []*pb.Compare{createdAt(key, rev), notLater}, Success: []*pb.RequestOp{put, txnOp(moveMark)}})
}

func txnOp(txn *pb.TxnRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: txn}}
}

func deleteOp(key string) *pb.RequestOp {
	del := &pb.DeleteRangeRequest{Key: []byte(key)}
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: del}}
}

// removeOp deletes a ticket's key together with its mark.
func removeOp(key string) *pb.RequestOp {
	op := deleteOp(key)
	op.GetRequestDeleteRange().RangeEnd = prefixEnd(key + mark)
	return op
}

// onLease holds if key is on the lease.
func onLease(key string, lease int64) *pb.Compare {
	return &pb.Compare{Key: []byte(key), Target: pb.Compare_LEASE, TargetUnion: &pb.Compare_Lease{Lease: lease}}
}

// valueIs holds if key exists, and its value compares so with value, byte by byte.
func valueIs(key string, result pb.Compare_CompareResult, value []byte) *pb.Compare {
	return &pb.Compare{Key: []byte(key), Target: pb.Compare_VALUE, Result: result, TargetUnion: &pb.Compare_Value{Value: value}}
}

// createdAt holds if key was created at rev. A missing key has revision zero.
func createdAt(key string, rev int64) *pb.Compare {
	return &pb.Compare{
		Key:         []byte(key),
		Target:      pb.Compare_CREATE,
		TargetUnion: &pb.Compare_CreateRevision{CreateRevision: rev},
	}
}
